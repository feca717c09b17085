"""A seeded sample of the sweep in benchmarks/virtual_op_db.py, in a process of its own."""

import collections


def test_a_sample_of_pytorchs_operator_database(on_unused_card):
    *lines, sabotaged = on_unused_card(
        """
        import random
        from benchmarks.virtual_op_db import judge, operators

        database = operators()
        for name in random.Random(0).sample(sorted(database), 100):
            verdict, detail = judge(database[name], "float32", 2)
            print(verdict, name, " ".join(detail.split()), sep="|")

        from willitfit.virtual.dispatch.twins import TWINS
        TWINS["aten::tanh_backward"] = lambda grad_output, output: grad_output
        print(judge(database["tanh"], "float32", 2)[0])
        """
    ).splitlines()
    assert [line for line in lines if line.startswith(("wrong", "failed"))] == []
    assert collections.Counter(line.split("|")[0] for line in lines)["right"] >= 80
    assert sabotaged == "wrong"
