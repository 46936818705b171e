from anabranch.cli import main

main(prog_name="anabranch")
