"""`python -m feint` is the `feint` command."""

from feint.cli.main import main

raise SystemExit(main())
