"""Lets `python -m ctrflow` run the command line."""

from ctrflow.cli.main import main

raise SystemExit(main())
