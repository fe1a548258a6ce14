from mlx_minimax_m3.cli.main import main

main(prog_name="m3")
