"""A student that adds up what two teachers say of x, which makes 4x. Start the three in any order:

    cd examples/pantheon
    python run_teacher1.py --out_port 8080 &
    python run_teacher2.py --out_port 8081 &
    python run_student.py --in_address0 127.0.0.1:8080 --in_address1 127.0.0.1:8081

A teacher with --out_path writes a file, which the student then takes as --in_path0 or --in_path1.
"""

import argparse
import sys

import numpy as np
from teaching import flag

from raydata_feed.compat.pantheon import Student

parser = argparse.ArgumentParser(description="The student of the Pantheon demo")
for number in "01":
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument(f"--in_address{number}")
    place.add_argument(f"--in_path{number}")
parser.add_argument("--test_send_recv", type=flag, nargs="?", const=True, default=False)
parser.add_argument("--batch_size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=1, help="the online teachers' --serving_times")
args = parser.parse_args()

student = Student(merge_strategy={"result": "sum"})
student.register_teacher(in_address=args.in_address0, in_path=args.in_path0)
student.register_teacher(in_address=args.in_address1, in_path=args.in_path1)
student.start()

online = [number for number, address in enumerate([args.in_address0, args.in_address1]) if address]
for number in online if args.test_send_recv else ():
    print(f"the student got {student.recv(number)!r} and {student.recv(number)!r}")
    student.send("greetings from the student", [number])

print(dict(student.get_knowledge_desc()))
for epoch in range(args.epochs):
    batches = list(student.get_knowledge_generator(args.batch_size)())
    x, result = (np.concatenate([batch[name] for batch in batches]) for name in ("x", "result"))
    if not np.array_equal(result, 4 * x):
        sys.exit("the merged result is not 4x")
    print(f"epoch {epoch}: the result is 4x for {len(x)} rows, and adds up to {result.sum()}")
