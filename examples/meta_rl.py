"""A recurrent actor-critic (Wang et al. 2016) on bandits whose cue identifies the best arm.

In tests the cue is random, so the agent must find the best arm from its rewards.
"""

import argparse

import torch
from common import REGULARIZER_NAMES, create_parser
from torch import Tensor, nn
from torch.nn import functional as F

from mer_plugin import MutualExclusivenessRegularizer, shared_answer_penalty

ARM_COUNT, CUE_COUNT, TRIAL_COUNT, BANDIT_COUNT, HIDDEN_SIZE = 3, 6, 15, 64, 32
STEP_COUNT, EPISODE_COUNT = 400, 2000


class Agent(nn.Module):
    """The hidden state summarizes actions and rewards; the policy also sees the cue."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.GRUCell(ARM_COUNT, HIDDEN_SIZE)
        self.actor, self.critic = nn.Linear(HIDDEN_SIZE, ARM_COUNT), nn.Linear(HIDDEN_SIZE, 1)
        self.cues = nn.Embedding(CUE_COUNT, ARM_COUNT)

    def compute_logits(self, hidden: Tensor, cue: Tensor) -> Tensor:
        return self.actor(hidden) + 5 * self.cues(cue)

    def run_episodes(self, cue: Tensor, best_arm: Tensor) -> list[Tensor]:
        """Return states, log-probabilities, actions and rewards, each `[trials, bandits, ...]`."""
        hidden, trials = torch.zeros(len(cue), HIDDEN_SIZE), []
        for _ in range(TRIAL_COUNT):
            log_probs = self.compute_logits(hidden, cue).log_softmax(-1)
            action = F.one_hot(log_probs.exp().multinomial(1)[:, 0], ARM_COUNT)
            reward = (0.1 + 0.8 * action[torch.arange(len(cue)), best_arm]).bernoulli()
            trials.append((hidden, log_probs, action, reward))
            hidden = self.memory(action * (2 * reward[:, None] - 1), hidden)
        return [torch.stack(part) for part in zip(*trials, strict=True)]


def train_and_test(arguments: argparse.Namespace, regularizer_name: str) -> float:
    """Return the fraction of pulls on the best arm, where the cue is random."""
    torch.manual_seed(arguments.seed)
    agent, regularizer = Agent(), MutualExclusivenessRegularizer()
    nn.init.zeros_(agent.cues.weight)
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    discounts = (0.5 ** (torch.arange(TRIAL_COUNT) - torch.arange(TRIAL_COUNT)[:, None])).triu()
    for _ in range(arguments.step_count):
        cue = torch.randint(CUE_COUNT, (BANDIT_COUNT,))
        best_arm = (
            torch.randint(ARM_COUNT, (BANDIT_COUNT,))
            if regularizer_name == "shuffle"
            else cue % ARM_COUNT
        )
        hidden, log_probs, actions, rewards = agent.run_episodes(cue, best_arm)
        advantage = discounts @ rewards - agent.critic(hidden)[..., 0]
        loss = (advantage.square() / 2 - (log_probs * actions).sum(-1) * advantage.detach()).mean()
        if regularizer_name == "shared":  # the added lines: every history with every cue
            logits = agent.compute_logits(
                hidden.transpose(0, 1)[:, :, None], torch.arange(CUE_COUNT)
            )
            loss = loss + shared_answer_penalty(logits.flatten(1, 2))
        if regularizer_name == "absolute":
            loss = loss + regularizer(hidden[-1], (actions * rewards[..., None]).mean(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    cue, best_arm = (
        torch.randint(CUE_COUNT, (arguments.episode_count,)),
        torch.randint(ARM_COUNT, (arguments.episode_count,)),
    )
    return (agent.run_episodes(cue, best_arm)[2].argmax(-1) == best_arm).float().mean().item()


if __name__ == "__main__":
    arguments = create_parser(__doc__, STEP_COUNT, REGULARIZER_NAMES, EPISODE_COUNT).parse_args()
    for name in arguments.regularizer_names:
        print(f"regularizer {name}: test accuracy {train_and_test(arguments, name):.1%}")
