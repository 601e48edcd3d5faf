from swiglu_kit.cli import app

app(prog_name="swiglu")
