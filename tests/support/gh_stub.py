"""A stub for `gh api`. It serves pull request 7 of owner/name from the JSON file that `GH_STUB_STATE` names."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

PAGE_SIZE = 30


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["api"])
    parser.add_argument("endpoint")
    parser.add_argument("--method", default="GET")
    parser.add_argument("--field")
    parser.add_argument("--jq")
    parser.add_argument("--paginate", action="store_true")
    parser.add_argument("--silent", action="store_true")
    arguments = parser.parse_args()
    state_path = Path(os.environ["GH_STUB_STATE"])
    state = json.loads(state_path.read_text())
    comments, pages = state["comments"], []
    body = arguments.field and Path(arguments.field.removeprefix("body=@")).read_text("utf-8")
    endpoint = arguments.endpoint.removeprefix("repos/owner/name/")
    if f"{arguments.method} {endpoint}" == state["failing_request"]:
        sys.exit("gh: Server Error (HTTP 500)")
    match arguments.method, *endpoint.split("/"):
        case "GET", "pulls", "7":
            pages = [{"head": {"sha": state["head_sha"]}}]
        case "GET", "issues", "7", "comments":
            pages = [comments[start : start + PAGE_SIZE] for start in range(0, len(comments) + 1, PAGE_SIZE)]
        case "POST", "issues", "7", "comments":
            comments.append({"id": len(comments), "user": {"login": "github-actions[bot]"}, "body": body})
        case "PATCH", "issues", "comments", comment_id:
            comments[int(comment_id)]["body"] = body
        case _:
            sys.exit("gh: Not Found (HTTP 404)")
    state_path.write_text(json.dumps(state))
    for page in pages if arguments.paginate else pages[:1]:
        subprocess.run(["jq", "--raw-output", arguments.jq], input=json.dumps(page), text=True, check=True)


if __name__ == "__main__":
    main()
