//go:build e2e

package nomad

import (
	"net/url"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// giveBack runs the operator's script to register a volume that only the driver knows. The arguments are those of "volume manifest".
func (c *cluster) giveBack(t testing.TB, args ...string) {
	t.Helper()
	_, err := c.operate(t, t.TempDir(), `nomad-hostpath volume manifest "$@" --for nomad | nomad volume register -`, args...)
	rig.Check(t, err)
}

// registerManifests holds "volume manifest" to Nomad's own reading of it.
func registerManifests(t *testing.T, c *cluster) {
	m := c.machines[2]
	for _, made := range []struct{ name, id, flag string }{
		{"raw[0]", "raw[0]", "--block"},
		{`"写真" ${a} \`, `"写真" ${a} \`, "--param=shared=true"},
		{"a/b\n%{c} ${", "a-b-c", "--fs=ext4"},
	} {
		m.shell(t, `hostpath-csi volume create "$@" --size 16MiB --node `+m.name, made.name, made.flag)
		c.giveBack(t, made.name)
		if name := c.volume(t, url.PathEscape(made.id)).Name; name != made.name || c.holder(t, url.PathEscape(made.id)) != m {
			t.Errorf("Nomad has %q as %q, or on another client", made.name, name)
		}
		c.nomad(t, "volume", "delete", made.id)
	}

	// A static volume has no size, and cannot be expanded to one.
	c.giveBack(t, "media@"+m.name, "--name", "static")
	c.nomad(t, "job", "run", "-detach", "-var", "name=static", "-var", "volume=static", "-var", "count=2", exampleFile)
	w := writer{c.awaitAllocations(t, "static", 2)[0], c, "static", "static"}
	w.expectOn(t, m)
	w.fill(t)
	w.stop(t)
	c.nomad(t, "volume", "deregister", "static")

	s := shipped(t, "image", "returned").on(t, m)
	c.create(t, s)
	c.nomad(t, "volume", "deregister", "returned")
	c.giveBack(t, "returned")
	w = c.startWriter(t, "returned")
	_, err := c.operate(t, t.TempDir(), `nomad-hostpath volume manifest returned --for nomad | sed s/320MiB/480MiB/ | nomad volume register -`)
	rig.Check(t, err)
	w.expectSize(t, 480)
	w.stop(t)

	// The manual says that its first specification finds it too.
	externalID := c.volume(t, "returned").ExternalID
	c.nomad(t, "volume", "deregister", "returned")
	c.create(t, s)
	if now := c.volume(t, "returned").ExternalID; now != externalID {
		t.Errorf("the volume was %s, and is now %s", externalID, now)
	}
	c.delete(t, "returned")
}
