package metrics

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

// emit adds a series to a metric, with its labels as names and values in turn.
type emit func(value int64, labels ...string)

// family returns the emit that writes a metric in Prometheus' text format. The metric is a counter if its name ends in
// _total, and is left out if it gets no series. All of its series must come before those of the next metric.
func family(w io.Writer, name, help string) emit {
	kind := "gauge"
	if strings.HasSuffix(name, "_total") {
		kind = "counter"
	}
	name = prefix + name
	line := fmt.Appendf(nil, "# HELP %[1]s %[2]s\n# TYPE %[1]s %[3]s\n", name, help, kind)
	return func(value int64, labels ...string) {
		line = append(line, name...)
		line = append(appendLabels(line, labels), ' ')
		line = append(strconv.AppendFloat(line, float64(value), 'g', -1, 64), '\n')
		_, _ = w.Write(line) // It fails only if the scraper has gone.
		line = line[:0]
	}
}

// labelEscaper quotes as Prometheus' text format asks.
var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func appendLabels(line []byte, labels []string) []byte {
	if len(labels) == 0 {
		return line
	}
	before := byte('{')
	for pair := range slices.Chunk(labels, 2) {
		line = append(append(append(line, before), pair[0]...), `="`...)
		line = append(append(line, labelEscaper.Replace(labelValue(pair[1]))...), '"')
		before = ','
	}
	return append(line, '}')
}

// labelValue repairs what would make Prometheus drop the whole scrape.
func labelValue(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

func oneIf(isTrue bool) int64 {
	if isTrue {
		return 1
	}
	return 0
}
