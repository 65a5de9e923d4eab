from newaconf.cli import main

main()
