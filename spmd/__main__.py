from spmd.cli.main import main

main()
