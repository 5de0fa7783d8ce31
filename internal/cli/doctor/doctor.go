// Package doctor looks for what would keep a node from serving volumes, and gives the fix. It changes nothing.
package doctor

import "fmt"

// Level is how bad a finding is.
type Level string

// The levels.
const (
	OK   Level = "ok"
	Note Level = "note" // a feature is not available, which is fine unless it is wanted
	Fail Level = "FAIL"
)

// Finding is the result of one check. Unless it is OK, its text ends with the fix.
type Finding struct {
	Level Level  `json:"level"`
	Check string `json:"check"`
	Text  string `json:"text"`
}

// Report is a list of findings.
type Report []Finding

func (r *Report) addf(level Level, check, format string, args ...any) {
	*r = append(*r, Finding{Level: level, Check: check, Text: fmt.Sprintf(format, args...)})
}

// judge adds a failure for an error, whose text includes its fix, or else an OK finding.
func (r *Report) judge(err error, level Level, check, good string) {
	if err != nil {
		r.addf(level, check, "%v", err)
	} else {
		r.addf(OK, check, "%s", good)
	}
}

// Failures counts the findings that need a fix.
func (r *Report) Failures() (n int) {
	for _, finding := range *r {
		if finding.Level == Fail {
			n++
		}
	}
	return n
}
