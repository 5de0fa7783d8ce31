package metrics

import (
	"slices"
	"strings"

	dto "github.com/prometheus/client_model/go"
)

// gauges builds finished readings, whose series can share their labels.
type gauges []*dto.MetricFamily

type gauge struct{ *dto.MetricFamily }

func (g *gauges) add(name, help string) gauge {
	family := &dto.MetricFamily{Name: new(prefix + name), Help: &help, Type: dto.MetricType_GAUGE.Enum()}
	*g = append(*g, family)
	return gauge{family}
}

// counter is a reading of something that the engine counts.
type counter struct{ *dto.MetricFamily }

func (g *gauges) addCounter(name, help string) counter {
	family := g.add(name, help).MetricFamily
	family.Type = dto.MetricType_COUNTER.Enum()
	return counter{family}
}

func (c counter) set(value int64, labels []*dto.LabelPair) {
	c.Metric = append(c.Metric, &dto.Metric{Label: labels, Counter: &dto.Counter{Value: new(float64(value))}})
}

// filled leaves out the families without a series, which cannot be encoded.
func (g gauges) filled() gauges {
	return slices.DeleteFunc(g, func(family *dto.MetricFamily) bool { return len(family.GetMetric()) == 0 })
}

func (g gauge) set(value int64, labels []*dto.LabelPair) {
	g.Metric = append(g.Metric, &dto.Metric{Label: labels, Gauge: &dto.Gauge{Value: new(float64(value))}})
}

func (g gauge) setBool(value bool, labels []*dto.LabelPair) {
	if value {
		g.set(1, labels)
	} else {
		g.set(0, labels)
	}
}

// labels takes names and values in turn.
func labels(pairs ...string) []*dto.LabelPair {
	all := make([]*dto.LabelPair, 0, len(pairs)/2)
	for pair := range slices.Chunk(pairs, 2) {
		all = append(all, &dto.LabelPair{Name: new(pair[0]), Value: new(labelValue(pair[1]))})
	}
	return all
}

// labelValue repairs what would make Prometheus drop the whole scrape.
func labelValue(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
