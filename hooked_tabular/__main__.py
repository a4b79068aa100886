from hooked_tabular.cli import main

main()
