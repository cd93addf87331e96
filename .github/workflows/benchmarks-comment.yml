# This may comment, so it checks out nothing and runs nothing from the pull request. The report is only text to
# it, and which pull request gets it is asked of GitHub, not of the artifact.
name: benchmarks-comment

on:
  workflow_run:
    workflows: [benchmarks]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request' &&
      contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: report
          path: ${{ runner.temp }}/artifact
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - uses: actions/github-script@v8
        with:
          script: |
            const run = context.payload.workflow_run;
            const head = `${run.head_repository.owner.login}:${run.head_branch}`;
            const pulls = await github.rest.pulls.list({ ...context.repo, head, state: "open" });
            const pull = pulls.data.find((each) => each.head.sha === run.head_sha);
            if (!pull) return core.info("The pull request has moved on.");

            const mark = "<!-- benchmarks -->";
            const report = require("fs").readFileSync(`${process.env.RUNNER_TEMP}/artifact/report.md`, "utf8");
            const origin = `Written by [this pull request's own code](${run.html_url}) at ${run.head_sha}.`;
            const body = [mark, origin, report.slice(0, 60000).replaceAll("@", "@\u200b")].join("\n\n");

            const issue = { ...context.repo, issue_number: pull.number };
            const comments = await github.paginate(github.rest.issues.listComments, issue);
            const earlier = comments.find(
              (each) => each.user.login === "github-actions[bot]" && each.body.startsWith(mark),
            );
            if (earlier) await github.rest.issues.updateComment({ ...context.repo, comment_id: earlier.id, body });
            else await github.rest.issues.createComment({ ...issue, body });
