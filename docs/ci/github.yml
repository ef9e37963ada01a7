name: detector gates
on:
  pull_request:
  merge_group:
  push:
    branches: [main]
permissions:
  contents: read

jobs:
  gates:
    runs-on: ubuntu-latest
    outputs:
      markdown-id: ${{ steps.markdown.outputs.artifact-id }}
    env:
      # The report shows dataset images, and anyone can download the artifacts of a public repository.
      UPLOAD_IMAGES: ${{ github.event.repository.private || vars.DETGATE_UPLOAD_IMAGES == 'true' }}
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
          fetch-depth: 2  # Includes the parents of a pull request's merge commit.
      - name: Fetch the base commit
        env:
          MERGE_GROUP_BASE_SHA: ${{ github.event.merge_group.base_sha }}
          PUSH_BEFORE_SHA: ${{ github.event.before }}
        run: |
          fail() { echo "::error::$1"; exit 1; }
          case "$GITHUB_EVENT_NAME" in
            pull_request)
              base=$(git rev-parse --verify --quiet "$GITHUB_SHA^1") ||
                fail "The clone lacks the parent of merge commit $GITHUB_SHA. Check out with fetch-depth: 2 and no ref." ;;
            merge_group) base=$MERGE_GROUP_BASE_SHA ;;
            push) base=$PUSH_BEFORE_SHA ;;
            *) base= ;;
          esac
          [[ $base =~ [^0] ]] ||
            fail "This $GITHUB_EVENT_NAME event has no base commit. Open a pull request, or push to an existing branch."
          [[ $base != "$(git rev-parse HEAD)" ]] ||
            fail "The base commit $base is HEAD itself. Remove ref from the checkout step."
          git fetch --depth=1 origin "$base" ||
            fail "The base commit $base cannot be fetched. If a force push removed it, push it to any branch and re-run."
          git lfs fetch origin "$base"
          echo "BASE_SHA=$base" >> "$GITHUB_ENV"
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
      - run: sudo apt-get update && sudo apt-get install -y libgl1
      - name: Install the pinned torch, built for the CPU, and then the rest
        run: |
          sed -nE 's/^(torch(vision)? *[=<>~][^;#\\]*).*/\1/p' requirements.txt > torch-pins.txt
          pip install torch torchvision -c torch-pins.txt --index-url https://download.pytorch.org/whl/cpu
          pip install -r requirements.txt
      - uses: actions/cache/restore@v6
        with:
          path: .detgate-cache
          key: detgate-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: detgate-
      - run: >-
          pytest --detgate-base-ref="$BASE_SHA" --detgate-cache-dir=.detgate-cache
          --detgate-html=detgate.html --detgate-markdown="$RUNNER_TEMP/detgate.md"
      - uses: actions/upload-artifact@v7
        id: markdown
        if: ${{ !cancelled() }}
        with:
          name: detgate-markdown-${{ github.run_attempt }}
          path: ${{ runner.temp }}/detgate.md
      - name: Remove the thumbnails from the cache, which a fork's pull request can restore
        if: ${{ always() && env.UPLOAD_IMAGES != 'true' }}
        run: rm -f .detgate-cache/copies-cache.sqlite*
      - uses: actions/cache/save@v6
        if: ${{ !cancelled() }}
        with:
          path: .detgate-cache
          key: detgate-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && env.UPLOAD_IMAGES == 'true' }}
        with:
          name: detgate-report
          path: detgate.html

  # Optional. It is a separate job so that the tests never run with a token that can write.
  comment:
    needs: gates
    # A pull request from a fork has a read-only token, and other events have no pull request.
    if: ${{ always() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        if: ${{ needs.gates.outputs.markdown-id }}
        with:
          artifact-ids: ${{ needs.gates.outputs.markdown-id }}  # Not by name, which can match an earlier attempt's.
      - name: Create or update the pull request comment
        if: ${{ always() }}
        env:
          GH_TOKEN: ${{ github.token }}
          PR_NUMBER: ${{ github.event.pull_request.number }}
          HEAD_SHA: ${{ github.event.pull_request.head.sha }}
          GATES_RESULT: ${{ needs.gates.result }}
          MARKER: <!-- detgate -->
        run: |
          latest_sha=$(gh api "repos/$GITHUB_REPOSITORY/pulls/$PR_NUMBER" --jq .head.sha)
          if [[ $latest_sha != "$HEAD_SHA" ]]; then
            echo "The pull request is now at $latest_sha, so the report for $HEAD_SHA is not posted."
            exit 0
          fi
          run_url=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID
          [[ -s detgate.md ]] || echo "## detgate has no report: see the job's log" > detgate.md
          printf '%s\n\n' "$MARKER" "Gates job for $HEAD_SHA: [$GATES_RESULT]($run_url)" | cat - detgate.md > comment.md

          issues=repos/$GITHUB_REPOSITORY/issues
          comment_ids=$(gh api --paginate "$issues/$PR_NUMBER/comments" \
            --jq '.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER))) | .id')
          [[ -n $comment_ids ]] || gh api --silent --method POST "$issues/$PR_NUMBER/comments" --field body=@comment.md
          for comment_id in $comment_ids; do
            gh api --silent --method PATCH "$issues/comments/$comment_id" --field body=@comment.md
          done
