from hvdlaunch.cli.main import main

main()
