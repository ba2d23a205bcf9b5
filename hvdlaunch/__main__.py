from hvdlaunch.launcher.cli.main import main

main()
