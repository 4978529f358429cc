import sys

from plugrl_async.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
