"""What is known of an environment, and so which rules apply to it."""

from dataclasses import dataclass
from functools import cached_property, partial

from builder.inventory.builds import environment_cuda
from builder.inventory.model import Inventory
from builder.spec.environment import parsed
from builder.spec.fields import name_of
from builder.spec.model import Spec
from builder.spec.rules import Rule
from builder.spec.target import Target


@dataclass(frozen=True)
class RuleContext:
    inventory: Inventory
    spec: Spec
    target: Target | None

    @cached_property
    def cuda(self) -> str | None:
        return self.target.cuda if self.target else environment_cuda(self.inventory, self.spec)

    @property
    def arch(self) -> str | None:
        return self.inventory.arch or (self.target.arch if self.target else None)

    @property
    def python(self) -> str | None:
        return self.inventory.python or (self.target.python if self.target else None)

    @property
    def gpu(self) -> str | None:
        return self.target.gpu if self.target else self.inventory.gpu

    @cached_property
    def release(self) -> str | None:
        stack = self.inventory.packages.get(self.spec.stack.name)
        version = parsed(stack.version) if stack else None
        return version.public if version else None

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The features of which a package is installed, whether or not gpubake installed it."""
        features, installed = self.spec.features, self.inventory.packages
        return tuple(n for n in features if any(name_of(each) in installed for each in features[n].requires))

    @cached_property
    def rules(self) -> tuple[tuple[Rule, bool], ...]:
        """Each rule that may apply, and whether it certainly applies."""
        answers = ((rule, self._applies(rule)) for rule in self.spec.rules)
        return tuple((rule, bool(answer)) for rule, answer in answers if answer is not False)

    @cached_property
    def rewrites(self) -> tuple[Rule, ...]:
        """The rules that may apply and that change requirements."""
        return tuple(r for r, _ in self.rules if r.drop or r.replace or r.override or r.metadata)

    def is_absent(self, name: str) -> bool:
        inventory = self.inventory
        return name not in inventory.packages and (inventory.complete or name in inventory.absent)

    def why(self, rule: Rule) -> str:
        """Returns the rule's reason, and where it is written. Finding that line parses its file."""
        places = filter(None, [f"rule {rule.id}", self.spec.where(rule), rule.source])
        return f"{rule.reason} ({', '.join(places)})"

    def _applies(self, rule: Rule) -> bool | None:
        """Returns whether the rule applies, or None if too little is known to tell."""
        if self.target and rule.id in self.target.without_rules:
            return False
        if rule.when.release and self.is_absent(self.spec.stack.name):
            return False
        if rule.when.gpu and self.gpu is None:
            hosts = {arch for gpu in rule.when.gpu for arch in self.spec.gpus[gpu].arch}
            if self.target or self.arch not in (None, *hosts):
                return False
        # A bare major stands for all of its minors.
        cudas = [self.cuda] if not self.cuda or "." in self.cuda else [f"{self.cuda}.0", f"{self.cuda}.99"]
        holds = partial(rule.when.holds, release=self.release, arch=self.arch, python=self.python)
        answers = {holds(cuda=cuda, gpu=self.gpu, features=self.features) for cuda in cudas}
        return answers.pop() if len(answers) == 1 else None
