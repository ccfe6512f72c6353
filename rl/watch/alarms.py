"""Acting on what the collapse guard finds: a warning for each new sign, and a stop when signs have lasted."""

from collections.abc import Sequence

from nibble.core.errors import Collapsed
from nibble.core.progress import log
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch import guard
from nibble.rl.watch.signs import Row, Sign
from nibble.rl.watch.tracking import Tracker
from nibble.trainer.settings import TeacherSettings


class Guard:
    """Adds its counters to each DAPO step's line. It raises `Collapsed` after `patience` unhealthy steps."""

    def __init__(
        self,
        folder: RunFolder,
        tracker: Tracker,
        patience: int | None,
        gap_causes: str,
        teacher: TeacherSettings | None = None,
    ) -> None:
        self._teacher = teacher
        self._folder, self._tracker, self._patience, self._gap_causes = folder, tracker, patience, gap_causes
        self.signs: list[Sign] = []
        """Of the last step."""
        self.first_norm = 0.0
        """B's, as this launch found it or the stage began."""

    def judge(self, row: Row, max_gap: float) -> None:
        step = row["step"]
        if row["rollout/kept_groups"] == 0:
            log.warning(f"step {step} trained on nothing: no group had episodes with different rewards")
        for name, key in (("over_budget", "trainer.token_budget"), ("capped", "rollout.max_episode_tokens")):
            if share := row[f"rollout/{name}_ratio"]:
                log.warning(f"step {step}: {share:.0%} of episodes were ended early, at {key}")
        histories = self._folder.histories()
        self._act_on(row, guard.judge(row, histories, self.first_norm, max_gap, self._gap_causes, self._teacher))
        if row[guard.SOLVED_STEPS] == 1:
            log.info(f"step {step}: the task looks learnt, as no group has different rewards any more")

    def judge_evaluation(self, rewards: Sequence[float], row: Row) -> None:
        if fall := guard.judge_evaluation(row, self._folder.comparable_rows(), rewards):
            self._act_on(row, [*self.signs, fall])

    def _act_on(self, row: Row, signs: list[Sign]) -> None:
        known, self.signs = {sign.title for sign in self.signs}, signs
        for sign in (sign for sign in signs if sign.title not in known):
            text = f"step {row['step']}: {sign.finding}" + (f". If it lasts: {sign.advice}" if sign.is_serious else "")
            log.warning(text)
            self._tracker.alert(sign.title, text)
        if self._patience and row[guard.UNHEALTHY_STEPS] >= self._patience:
            raise Collapsed(guard.diagnosis(signs, row[guard.UNHEALTHY_STEPS]))
