"""The largest differences from each publisher's code, with random weights at full size.

The arguments name the families to run; without any, all run.
"""

import sys

from stand_ins import FAMILIES_AND_TASKS, OTHER_VERSIONS, full_size

from hooked_tabular.upstream.verify import AS_LARGE, OUTPUT, verify

if __name__ == "__main__":
    print(f"{'':12}{'':16}{'any block':>10}{'output':>10}{'hooks':>7}  against")
    for family, task in [*FAMILIES_AND_TASKS, *OTHER_VERSIONS]:
        if sys.argv[1:] and family not in sys.argv[1:]:
            continue
        with full_size(family, task) as model:
            result = verify(model)
        output = max(result.errors.pop(OUTPUT), result.errors.pop(AS_LARGE))
        errors = f"{max(result.errors.values()):>10.0e}{output:>10.0e}"
        print(f"{family:12}{task:16}{errors}{len(model.hook_dict):>7}  {result.against}")
