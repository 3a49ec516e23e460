"""Generation over either executor: scheduling, sampling and stopping."""
