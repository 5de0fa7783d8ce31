//go:build e2e

package nomad

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// checkVariables has Nomad render the shipped job, without running it.
func checkVariables(t *testing.T, c *cluster) {
	render := func(variables string) (string, error) {
		args := []string{"job", "run", "-output"}
		for variable := range strings.FieldsSeq(variables) {
			args = append(args, "-var", variable)
		}
		return c.try("", append(args, driverFile)...)
	}
	const several = `pool_size=1.5T pool_disk=ssd disks={ssd="/mnt/ssd"} extra_pools={logs="20Gi"} keep_deleted=1h30m`
	for variables, want := range map[string][]string{
		"":                         nil, // so that the job still runs an older release
		"pool_size=100GiB":         {"--pool=pool=100GiB:default"},
		"keep_deleted=1w2d":        {"--keep-deleted=1w2d"},
		"sync_bandwidth=50MiB":     {"--sync-bandwidth=50MiB"},
		several:                    {"--pool=logs=20Gi", "--pool=pool=1.5T:ssd", "--keep-deleted=1h30m"},
		several + " driver=docker": {"--pool=logs=20Gi", "--pool=pool=1.5T:ssd", "--keep-deleted=1h30m"},
	} {
		out, err := render(variables)
		rig.Check(t, err)
		var rendered struct {
			Job struct {
				TaskGroups []struct {
					Tasks []struct{ Config struct{ Args []string } }
				}
			}
		}
		rig.Check(t, json.Unmarshal([]byte(out), &rendered))
		got := slices.DeleteFunc(rendered.Job.TaskGroups[0].Tasks[0].Config.Args, func(arg string) bool {
			return !strings.HasPrefix(arg, "--pool") && !strings.HasPrefix(arg, "--keep-deleted") && !strings.HasPrefix(arg, "--sync")
		})
		if !slices.Equal(got, want) {
			t.Errorf("%q gives the flags %q", variables, got)
		}
	}
	for variables, fix := range map[string]string{
		"pool_size=100":                               "such as 100GiB",
		"pool_size=1G pool_disk=ssd":                  "add it to disks",
		`pool_size=1G disks={pool="/mnt/pool"}`:       "give it another",
		"pool_size=1G driver=docker privileged=false": "leave privileged at true",
		`extra_pools={Logs="1G"}`:                     "a name of a-z",
		`extra_pools={logs="big"}`:                    "a size with its unit",
		`extra_pools={pool="1G"}`:                     "set pool_size",
		"sync_bandwidth=50MiB/s":                      "such as 50MiB",
		"keep_deleted=7":                              "24h or 7d",
	} {
		if _, err := render(variables); err == nil || !strings.Contains(err.Error(), fix) {
			t.Errorf("%q is not refused with %q: %v", variables, fix, err)
		}
	}
}
