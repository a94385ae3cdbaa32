from gpuflow.cli import main

main()
