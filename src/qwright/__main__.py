from qwright.cli import main

main()
