"""The list of commands."""

from cyclopts import App, Parameter

import lmkiln
from lmkiln.cli import (
    answering,
    converting,
    measuring,
    previewing,
    ranking,
    research,
    running,
    serving,
    speaking,
    training,
)

app = App(
    name="lmkiln",
    version=lmkiln.__version__,
    help_format="markdown",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    help="""Train, compare and run small language models.

    ```
    lmkiln train book.txt --out my-model --time 60s
    lmkiln generate my-model "Once upon a time"
    lmkiln generate openai-community/gpt2 "The capital of France is"
    ```
    """,
)
app.register_install_completion_command()
app.command(training.train)
app.command(previewing.data)
app.command(running.generate)
app.command(answering.chat)
app.command(answering.match)
app.command(answering.embed)
app.command(ranking.rerank)
app.command(measuring.evaluate, name="eval")
app.command(measuring.predict)
app.command(research.compare)
app.command(research.inspect)
app.command(serving.serve)
app.command(speaking.speak)
app.command(converting.import_model, name="import")
app.command(converting.export)
