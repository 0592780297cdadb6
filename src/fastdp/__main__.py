from fastdp.cli import main

main()
