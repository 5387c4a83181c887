"""`python -m sapwood` is the `sapwood` command."""

from sapwood.cli.app import main

if __name__ == "__main__":
    main()
