from dpagent.cli.main import main

raise SystemExit(main())
