# Copy to .github/workflows/stateward.yaml, and make the job a required check.
name: Stateward

on: pull_request

permissions:
  contents: read

concurrency:
  group: stateward-${{ github.ref }}
  cancel-in-progress: true

jobs:
  trials:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      STATEWARD_REPOSITORY: OWNER/stateward # where you keep Stateward's source
      STATEWARD_REF: main # better, a commit
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ env.STATEWARD_REPOSITORY }}
          ref: ${{ env.STATEWARD_REF }}
          path: .stateward-source # a private repository also needs a `token`
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: pip install --constraint .stateward-source/constraints.txt "./.stateward-source[postgres]"
      # Install your agent and your servers here.
      - name: Run the trials
        # Status 1 is a pass rate below the gate, and 3 a run that could not be judged. Either fails the check.
        run: stateward run --agent "$AGENT" -n 5 --min-pass-rate 0.9 --max-cost 10 --junit results/junit.xml
        env:
          AGENT: careful # an agent of your suite
          MODEL_API_KEY: ${{ secrets.MODEL_API_KEY }}
      - name: Write the report
        if: ${{ !cancelled() }}
        run: stateward report last --html results/report.html
      # Never upload .stateward itself: it holds the signing key.
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: stateward
          path: results
