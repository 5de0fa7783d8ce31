//go:build e2e

package nomad

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// cluster is one Nomad server with ACLs on, and its clients.
type cluster struct {
	subnet    int32
	bridge    string
	token     string
	namespace string // of its user's calls; empty for the default
	machines  []*machine
	server    *exec.Cmd
	serverDir string
}

var subnets atomic.Int32

// newCluster is patient with its clients, since a busy machine must not lose them.
func newCluster(t testing.TB, clients ...hardware) *cluster {
	t.Helper()
	return newClusterWith(t, `server { heartbeat_grace = "2m" }`, clients...)
}

// newClusterWith adds settings to the server's configuration.
func newClusterWith(t testing.TB, settings string, clients ...hardware) *cluster {
	t.Helper()
	sandbox.NeedRoot(t)
	sandbox.NeedTools(t, "nomad", "busybox", "ip", "nsenter")
	if _, err := os.Stat(inRepo(t, "bin/hostpath-csi")); err != nil {
		t.Fatalf("run this through make e2e-nomad: %v", err)
	}
	c := &cluster{subnet: subnets.Add(1)}
	c.bridge = fmt.Sprintf("br%d", c.subnet)
	// A bridge without an address of its own changes it as machines join.
	sandbox.Run(t, "ip", "link", "add", c.bridge, "up", "address", fmt.Sprintf("02:00:00:00:00:%02x", c.subnet), "type", "bridge")
	sandbox.Run(t, "ip", "address", "add", c.address(1)+"/24", "dev", c.bridge)
	c.startServer(t, settings)
	c.followAsOperator(t, manual(t, "Apply the policy", "sh"))
	for i, parts := range clients {
		c.machines = append(c.machines, newMachine(t, c, i+1, parts))
	}
	for _, m := range c.machines {
		await(t, func() error {
			var node struct{ Status string }
			if err := c.get("node/"+m.nodeID, &node); err != nil || node.Status != "ready" {
				return fmt.Errorf("%s is not ready: %q, %w", m.name, node.Status, err)
			}
			return nil
		})
	}
	return c
}

func (c *cluster) address(host int) string { return fmt.Sprintf("10.77.%d.%d", c.subnet, host) }

func (c *cluster) url() string { return "http://" + c.address(1) + ":4646" }

func (c *cluster) startServer(t testing.TB, settings string) {
	t.Helper()
	c.serverDir = sandbox.Dir(t)
	writeFile(t, c.serverDir+"/settings.hcl", settings)
	c.launchServer(t)
	t.Cleanup(func() {
		kill(c.server)
		if t.Failed() {
			showLog(t, "server", c.serverDir+"/nomad.log")
		}
	})
	var token struct{ SecretID string }
	await(t, func() error { return c.call(http.MethodPut, "acl/bootstrap", "", &token) })
	c.token = token.SecretID
}

func (c *cluster) launchServer(t testing.TB) {
	t.Helper()
	c.server = exec.Command("nomad", "agent", "-config", "testdata/agent.hcl", "-config", "testdata/server.hcl",
		"-config", c.serverDir+"/settings.hcl", "-data-dir", c.serverDir, "-bind", c.address(1), "-node", "server")
	start(t, c.server, c.serverDir+"/nomad.log")
}

// cleanEnv keeps the caller's proxies and the address of any real Nomad or Docker away from the tests.
func cleanEnv() []string {
	return []string{"PATH=" + os.Getenv("PATH") + ":/usr/local/bin", "HOME=/run", "CHECKPOINT_DISABLE=1", "NOMAD_CLI_SHOW_HINTS=0"}
}

// output runs a command as the cluster's operator.
func (c *cluster) output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Env = append(cleanEnv(), "NOMAD_ADDR="+c.url(), "NOMAD_TOKEN="+c.token, "NOMAD_NAMESPACE="+c.namespace)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	cmd.WaitDelay = time.Second
	if err := cmd.Start(); err != nil {
		return "", err
	}
	defer time.AfterFunc(3*time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
	if err := cmd.Wait(); err != nil {
		return "", fmt.Errorf("%q: %w\n%s%s", cmd.Args, err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

// missedProbe matches Nomad's own refusals after its probe of an instance has met a restart. It then takes the
// instance to be unhealthy and to have no capabilities until the next probe, 30 s later.
var missedProbe = regexp.MustCompile(`plugin ("hostpath" )?does not support|expand is not implemented|no healthy controllers|failed to find clients running controller`)

// try runs Nomad's command line, and repeats it where the manual says to after a restart of the driver.
func (c *cluster) try(stdin string, args ...string) (out string, err error) {
	sandbox.Poller{Limit: time.Minute, Interval: time.Second}.Holds(func() bool {
		cmd := exec.Command("nomad", args...)
		cmd.Stdin = strings.NewReader(stdin)
		out, err = c.output(cmd)
		return err == nil || !missedProbe.MatchString(err.Error())
	})
	return out, err
}

func (c *cluster) nomad(t testing.TB, args ...string) string {
	t.Helper()
	out, err := c.try("", args...)
	rig.Check(t, err)
	return out
}

// get reads from the HTTP API, which is far cheaper to poll than the command line.
func (c *cluster) get(path string, answer any) error { return c.call(http.MethodGet, path, "", answer) }

var httpClient = &http.Client{Transport: &http.Transport{}, Timeout: time.Minute}

func (c *cluster) call(method, path, body string, answer any) error {
	request, err := http.NewRequest(method, c.url()+"/v1/"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	if c.namespace != "" {
		query := request.URL.Query()
		query.Set("namespace", c.namespace)
		request.URL.RawQuery = query.Encode()
	}
	request.Header.Set("X-Nomad-Token", c.token)
	response, err := httpClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s: %s", path, response.Status, text)
	}
	return json.Unmarshal(text, answer)
}
