from kqn_dist.cli.app import app

app(prog_name="kqn-dist")
