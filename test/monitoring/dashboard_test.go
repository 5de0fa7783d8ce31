//go:build e2e

// Package monitoring runs the dashboard's queries on a real Prometheus that scrapes real drivers.
package monitoring

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestMain(m *testing.M) { rig.Main(m) }

type dashboard struct {
	Panels []struct {
		Title, Type string
		Targets     []struct{ Expr string }
	}
	Templating struct {
		List []struct{ Name, Type, Query string }
	}
}

// prometheus is a server's address.
type prometheus string

func startPrometheus(t *testing.T, targets []string) prometheus {
	sandbox.NeedTools(t, "prometheus")
	dir, address := sandbox.Dir(t), rig.FreeAddress(t)
	rig.Write(t, dir+"/config.yml", fmt.Sprintf(`
global: {scrape_interval: 500ms}
scrape_configs: [{job_name: drivers, static_configs: [{targets: ["%s"]}]}]
`, strings.Join(targets, `", "`)))
	server := exec.Command("prometheus", "--config.file", dir+"/config.yml", "--storage.tsdb.path", dir+"/data", "--web.listen-address", address, "--log.level", "warn")
	server.Stderr = os.Stderr
	rig.Check(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	sandbox.Await(t, "Prometheus is ready", func() bool {
		answer, err := http.Get("http://" + address + "/-/ready")
		return err == nil && answer.Body.Close() == nil && answer.StatusCode == http.StatusOK
	})
	return prometheus(address)
}

// values runs a query, with Grafana's variables set to all nodes and to the volumes that match.
func (p prometheus) values(t *testing.T, query, volumes string) (values []float64) {
	t.Helper()
	query = strings.NewReplacer("$instance", ".*", "$volume", volumes, "$__rate_interval", "2m").Replace(query)
	answer, err := http.PostForm("http://"+string(p)+"/api/v1/query", url.Values{"query": {query}})
	rig.Check(t, err)
	defer func() { _ = answer.Body.Close() }()
	var body struct {
		Error string
		Data  struct {
			Result []struct{ Value [2]json.RawMessage } // the time, and the value as a string
		}
	}
	if rig.Check(t, json.NewDecoder(answer.Body).Decode(&body)); body.Error != "" {
		t.Fatalf("%s: %s", query, body.Error)
	}
	for _, series := range body.Data.Result {
		value, err := strconv.ParseFloat(strings.Trim(string(series.Value[1]), `"`), 64)
		rig.Check(t, err)
		values = append(values, value)
	}
	return values
}

func TestEveryPanelShowsWhatTheDriversDo(t *testing.T) {
	sandbox.NeedRoot(t)
	text, err := os.ReadFile(rig.Source("deploy/grafana/dashboard.json"))
	rig.Check(t, err)
	var board dashboard
	rig.Check(t, json.Unmarshal(text, &board))

	fleet, repository := rig.NewFleet(t), restic.InDirectory(t, sandbox.Dir(t)).Prepare()
	targets := []string{rig.FreeAddress(t), rig.FreeAddress(t)}
	for _, target := range targets {
		fleet.Add(rig.OnXFS, append(repository.Flags(), "--http-listen", target)...)
	}
	p, n := startPrometheus(t, targets), fleet.Start().Nodes[0]
	db := n.CreateOn(rig.Spec{Name: "db", Bytes: 32 * rig.MiB, Params: rig.Params{
		"plugin": "image", "standbys": "1", "csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "data",
	}}, "n1", "n2")
	file := db.Mount() + "/file"
	n.Run("snapshot", "create", "db", "monday")
	n.Run("backup", "create", "db")
	rig.Check(t, os.Remove(n.CreateOn(rig.Spec{Name: "lost"}, "n1").Path()))
	n.Run("volume", "sync", "db")
	work := func(panel string) {
		sandbox.Run(t, "dd", "if=/dev/urandom", "of="+file, "bs=1M", "count=1", "oflag=direct")
		sandbox.Run(t, "dd", "if="+file, "of=/dev/null", "bs=1M", "iflag=direct")
		// Otherwise the standby's copy would never be a second old.
		if panel == "Sent to standbys" {
			n.Run("volume", "sync", "db")
		}
	}

	// The numbers at the top are known exactly, for all volumes and for db alone. Every other panel must show something above 0.
	exact := map[string][2]float64{
		"Nodes": {2, 2}, "Silent peers": {0, 0}, "Volumes": {2, 1}, "Volumes with a problem": {1, 0}, "Without a standby": {1, 0}, "Without a recent backup": {1, 0},
	}
	for _, panel := range board.Panels {
		want, isExact := exact[panel.Title]
		delete(exact, panel.Title)
		if (panel.Type == "row") != (len(panel.Targets) == 0) {
			t.Errorf("%q has %d queries", panel.Title, len(panel.Targets))
		}
		for _, target := range panel.Targets {
			sandbox.Await(t, panel.Title+" is right: "+target.Expr, func() bool {
				work(panel.Title)
				all := p.values(t, target.Expr, ".*")
				if isExact {
					return slices.Equal(append(all, p.values(t, target.Expr, "db")...), want[:])
				}
				return slices.ContainsFunc(all, func(value float64) bool { return value > 0 })
			})
		}
	}
	if len(exact) > 0 {
		t.Errorf("the dashboard lacks %v", exact)
	}

	// label_values is Grafana's own, and lists a label's values in some series. There are two nodes and two volumes.
	for _, variable := range board.Templating.List {
		if variable.Type != "query" {
			continue
		}
		query := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).ReplaceAllString(variable.Query, `count(group by ($2) ($1))`)
		if got := p.values(t, query, ".*"); !slices.Equal(got, []float64{2}) {
			t.Errorf("the variable %s has %v values", variable.Name, got)
		}
	}
}
