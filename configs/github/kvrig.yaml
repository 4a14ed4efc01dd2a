# Fails a pull request only for what it made worse. Copy this to .github/workflows/, and fill in the three
# lines marked CHANGE. docs/ci.md explains what it reports.
name: kvrig

on: pull_request

permissions:
  contents: read

jobs:
  hunt:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      KVRIG_SOURCE: https://example.com/kvrig.git  # CHANGE: your copy of kvrig's repository
      CONFIG: ci/kvrig.yaml  # CHANGE: your config, or a shipped one such as vllm-real
      PYTHONPATH: ${{ github.workspace }}  # CHANGE: the folder that holds your package
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # the pull request's merge commit, and its first parent, which is the base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install kvrig and vLLM, for the CPU
        run: |
          git clone --depth 1 "$KVRIG_SOURCE" "$RUNNER_TEMP/kvrig"
          PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu "$RUNNER_TEMP/kvrig/.ci/vllm-env" "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Hunt
        run: kvrig hunt "$CONFIG" --base HEAD^1 --seconds 120 --out "$RUNNER_TEMP/hunt" --junit "$RUNNER_TEMP/hunt/junit.xml"
      - name: Keep the repros and their logs
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: kvrig-hunt
          path: ${{ runner.temp }}/hunt
