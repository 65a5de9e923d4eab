import pytest
import torch
from torchaudio.functional import forced_align, merge_tokens

from newaconf.decode.ctc_viterbi import likeliest_tokens
from newaconf.decode.emissions import Emissions


@pytest.mark.parametrize("seed", range(20))
def test_the_path_is_torchaudios(seed):
    torch.manual_seed(seed)
    frames, blank = 30, 4
    log_probs, pieces = (3 * torch.randn(frames + 1, blank + 1)).log_softmax(-1), torch.randint(blank, (9,))
    path, scores = forced_align(log_probs[None, :frames], pieces[None], blank=blank)
    starts = [span.start for span in merge_tokens(path[0], scores[0], blank)]

    ranked, symbols = log_probs.sort(descending=True)
    tokens = likeliest_tokens(Emissions(symbols, ranked), pieces.tolist(), blank)
    assert [token.frame for token in tokens] == starts
    assert [token.probability for token in tokens] == pytest.approx(scores[0, starts].exp().tolist())
