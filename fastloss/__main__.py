"""`python -m fastloss`, which is the `fastloss` command in a form that torchrun can start."""

from fastloss.cli import main

if __name__ == "__main__":
    main()
