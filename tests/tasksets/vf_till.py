"""A verifiers taskset with a tool that has state. Its server is shared, or with `task.own_till` each episode's own."""

import verifiers.v1 as vf

__all__ = ["Payments"]


class Cash(vf.State):
    total: int = 0


class Till(vf.Toolset[vf.ToolsetConfig, Cash]):
    @vf.tool
    def pay(self, amount: int) -> str:
        """Put money into the till."""
        self.state.total += amount
        return f"The till holds {self.state.total}."


class PaymentData(vf.TaskData):
    price: int


class PaymentConfig(vf.TaskConfig):
    own_till: bool = False
    till: vf.ToolsetConfig = vf.ToolsetConfig()


class Payment(vf.Task[PaymentData, Cash, PaymentConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Till(config.till)] if config.own_till else []

    @vf.reward
    async def paid(self, trace):
        return trace.state.total == self.data.price

    @vf.reward(weight=1 / 64)
    async def length(self, trace):
        return len(trace.last_reply)


class PaymentsConfig(vf.TasksetConfig):
    task: PaymentConfig = PaymentConfig()


class Payments(vf.Taskset[Payment, PaymentsConfig]):
    @classmethod
    def toolsets(cls, config):
        return [] if config.task.own_till else [Till(config.task.till)]

    def load(self):
        return [Payment(PaymentData(prompt=f"Pay {price}", price=price), self.config.task) for price in range(1, 21)]


if __name__ == "__main__":
    Till.run()
