from harmony_guard.cli import main

raise SystemExit(main())
