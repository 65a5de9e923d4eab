"""Finding a known text in the output of a CTC head, however long the recording."""
