detector-gates:
  image: python:3.14-slim
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  before_script:
    - apt-get update && apt-get install -y --no-install-recommends git git-lfs libgl1 libglib2.0-0
    - git lfs install --local && git lfs pull
    - |
      fail() { echo "ERROR: $1" >&2; exit 1; }
      case "${CI_MERGE_REQUEST_EVENT_TYPE:-branch}" in
        detached) base=$CI_MERGE_REQUEST_DIFF_BASE_SHA ;;
        merged_result | merge_train) base=$CI_MERGE_REQUEST_TARGET_BRANCH_SHA ;;
        branch)
          # CI_COMMIT_BEFORE_SHA is all zeros in a manual or scheduled pipeline, and on a branch's first push.
          case "$CI_COMMIT_BEFORE_SHA" in
            *[!0]*) base=$CI_COMMIT_BEFORE_SHA ;;
            *) base=$DETGATE_FALLBACK_BASE ;;
          esac ;;
        *) base= ;;
      esac
      [ -n "$base" ] ||
        fail "This pipeline has no base commit. Push a change or, on a branch, set DETGATE_FALLBACK_BASE to a tag or a full SHA."
      git fetch --depth=1 origin "$base" ||
        fail "The base commit $base cannot be fetched. Check it, or if a force push removed it, push it to any branch."
      BASE_SHA=$(git rev-parse "FETCH_HEAD^{commit}")
      [ "$BASE_SHA" != "$(git rev-parse HEAD)" ] ||
        fail "The base commit $base is HEAD itself. Push a change, or set DETGATE_FALLBACK_BASE to an earlier commit."
    - git lfs fetch origin "$BASE_SHA"
    - sed -nE 's/^(torch(vision)? *[=<>~][^;#\\]*).*/\1/p' requirements.txt > torch-pins.txt
    - pip install torch torchvision -c torch-pins.txt --index-url https://download.pytorch.org/whl/cpu
    - pip install -r requirements.txt
  script:
    # The report shows dataset images, and non-members can download the artifacts of a public or internal project.
    - if [ "$CI_PROJECT_VISIBILITY" = private ] || [ "$DETGATE_UPLOAD_IMAGES" = true ]; then HTML_FLAG=--detgate-html=detgate.html; fi
    - pytest --detgate-base-ref="$BASE_SHA" --detgate-cache-dir=.detgate-cache --junitxml=junit.xml $HTML_FLAG
  cache:
    key: detgate
    paths: [.detgate-cache]
    when: always
  artifacts:
    when: always
    expose_as: detgate report
    paths: [detgate.html]
    reports:
      junit: junit.xml
