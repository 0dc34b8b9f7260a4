"""The failures that a user can act on. Any other exception is a bug in nbllm."""


class NbllmError(Exception):
    """A failure whose message names the cause and, where there is one, the way out."""

    def followed_by(self, sentence: str) -> "NbllmError":
        return type(self)(f"{self} {sentence}")


class SettingError(NbllmError, ValueError):
    """A setting outside its range. The command line reports it under the flag's name."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting = setting
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.setting} {self.problem}"

    def followed_by(self, sentence: str) -> NbllmError:
        return NbllmError(f"{self}. {sentence}")


class NotFiniteError(NbllmError):
    """A loss, a gradient or a logit is NaN or infinite."""


class TooLittleMemoryError(NbllmError):
    """No plan for the work fits in memory."""


class RewardError(NbllmError):
    """A user's function has raised, or has given what is no score."""


class WriteError(NbllmError):
    """The system refused to write a file."""


class ChangedInputError(NbllmError):
    """Something else wrote to a file that the job was reading."""


class LostRankError(NbllmError):
    """Another rank cannot be reached, so this process can use MPI no more."""


class Cancel(Exception):
    """A progress callback raises this to stop its job."""
