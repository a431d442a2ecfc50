from qwright.cli import supervised_main

supervised_main()
