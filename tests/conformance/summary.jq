# Sums up a Ginkgo report. A spec that was not selected has no reason for its skip, and does not count.
.[0]
| (.RunTime / 1e9 | round) as $seconds
| [.SpecReports[] | select(.LeafNodeType == "It")] as $specs
| ($specs | map(select(.State == "passed"))) as $passed
| ($specs | map(select(.State == "skipped" and .Failure.Message))) as $skipped
| ($specs | map(select(.State != "passed" and .State != "skipped"))) as $failed
| ($skipped | map(.Failure.Message) | group_by(.)[] | "    skipped \(length): \(.[0])"),
  ($failed[] | "    FAILED: \(.ContainerHierarchyTexts[1:] + [.LeafNodeText] | join(" ")): \(.Failure.Message[:400])"),
  "    \($passed | length) passed, \($failed | length) failed, \($skipped | length) skipped, in \($seconds) s"
