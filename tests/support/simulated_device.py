"""A NumPy stand-in for a `KVCache`, which sees nothing but `step.inputs`."""

import numpy as np

POISON = -1


class Device:
    """Request tables and one integer per slot."""

    def __init__(self, plan):
        self.plan, self.page_size = plan, plan.page_size
        kinds = [group.retention.kind for group in plan.groups]
        self.table_groups = [g for g, kind in enumerate(kinds) if kind != "state"]
        self.state_groups = [g for g, kind in enumerate(kinds) if kind == "state"]
        shapes = enumerate(map(plan.table_shape_of, plan.groups))
        self.tables = {g: np.zeros(shape, np.int64) for g, shape in shapes if shape}
        self.arenas = [
            np.full((arena.num_pages, plan.page_size), POISON, np.int64) for arena in plan.arenas
        ]

    def memory(self, g):
        return self.memory_of(self.plan.groups[g].arena)

    def memory_of(self, arena):
        stripes = self.plan.arenas[arena].stripes
        return self.arenas[stripes.home if stripes else arena]

    def state_pages(self, g, slots):
        """`[slots, pages]`. A state's value is in each of its pages."""
        return self.tables[g][slots] if g in self.tables else np.array(slots)[:, None]

    def read_states(self, fields):
        return [
            self.memory(g)[self.state_pages(g, fields.state_slots[s, 0]), 0]
            for s, g in enumerate(self.state_groups)
        ]

    def index(self, g, row, positions):
        columns, offsets = np.divmod(np.asarray(positions, np.int64), self.page_size)
        return self.tables[g][row, columns], offsets

    def begin(self, inputs):
        fields = inputs.unpack()
        for g, changed in zip(self.state_groups, fields.slot_pages, strict=True):
            for slot, *pages in changed[changed[:, 0] > 0]:
                self.tables[g][slot] = pages[: self.tables[g].shape[1]]
        for table, g in enumerate(self.table_groups):
            entries = iter(fields.entries[table].tolist())
            changes = zip(fields.rows, fields.entry_starts[table], fields.entry_counts[table])  # noqa: B905
            for row, start, count in changes:
                self.tables[g][row, start : start + count] = [next(entries) for _ in range(count)]
            memory = self.memory(g)
            for source, target in fields.copies[table].T:
                memory[target] = memory[source]
            for source, target in fields.moves[table].T:
                memory.flat[target] = memory.flat[source]
        return fields
