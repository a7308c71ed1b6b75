from drillyard.cli.main import main

raise SystemExit(main())
