from tensorlift.cli import main

main()
