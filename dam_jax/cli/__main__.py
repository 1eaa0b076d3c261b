from dam_jax.cli import main

main()
