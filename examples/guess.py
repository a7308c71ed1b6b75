from drillyard import Env, Step, Task


class Guess(Env):
    system = "Guess my number from 1 to 9. Reply with one digit."
    max_turns = 4
    action_pattern = r"[1-9]"

    def reset(self, task: Task) -> str:
        self.secret = task.rng.randint(1, 9)
        return "Your guess?"

    def step(self, action: str) -> Step:
        if int(action) == self.secret:
            return Step("Right.", reward=1.0, done=True, solved=True)
        return Step("Higher." if int(action) < self.secret else "Lower.")
