from ctrflow.cli.main import main

raise SystemExit(main())
