from opforge.cli.app import main

main()
