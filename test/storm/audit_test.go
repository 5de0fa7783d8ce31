package storm_test

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// audit waits until every node has what the model says, and nothing else. No request may be under way.
func (c *cluster) audit() error {
	for _, n := range c.nodes {
		if err := c.insist(fmt.Sprint("audit ", n), func(ctx context.Context) error { return c.auditNode(ctx, n) }); err != nil {
			return err
		}
	}
	return nil
}

func (c *cluster) auditNode(ctx context.Context, n *node) error {
	var roles, stored, homed, mounted []string
	for _, v := range c.volumes {
		switch place := slices.Index(v.homes, n); {
		case place == 0:
			roles, stored = append(roles, v.id+" primary"), append(stored, v.uuid())
		case place > 0:
			roles = append(roles, v.id+" standby")
		}
		if slices.Contains(v.homes, n) && len(v.homes) > 1 {
			homed = append(homed, v.uuid())
		}
		if v.isInUse() && v.at == n {
			mounted = append(mounted, v.id, v.id) // A stage and a publish.
		}
	}
	resp, err := n.client.Admin().ListVolumes(ctx, &adminpb.ListRequest{Standbys: true})
	if err != nil {
		return err
	}
	var listed []string
	for _, v := range resp.GetVolumes() {
		if v.GetRole() == "" {
			v.Role = "primary"
		}
		listed = append(listed, v.GetId()+" "+v.GetRole())
	}
	for _, check := range []struct {
		what      string
		got, want []string
	}{
		{"the list", listed, roles},
		{"volumes/", n.entries("volumes/*"), stored},
		{"moments/", n.entries("moments/*"), homed},
		{"snapshots/", n.entries("snapshots/*"), nil},
	} {
		if slices.Sort(check.got); !slices.Equal(check.got, slices.Sorted(slices.Values(check.want))) {
			return notYet("%s has %q, want %q", check.what, check.got, check.want)
		}
	}
	// While there are syncs, old moments keep passing through the trash.
	if got := n.entries("trash/*"); len(c.volumes) == 0 && len(got) > 0 {
		return notYet("trash/ has %q", got)
	}
	for _, uuid := range homed {
		// Each other home may need a base of its own, beside the last moment.
		if held := n.entries("moments/" + uuid + "/*-*"); len(held) > len(c.nodes) {
			return notYet("moments/%s has %q", uuid, held)
		}
	}
	if got := sandbox.Mounts(n.Dir); len(got) != len(mounted) {
		return notYet("the mounts are %q, want those of %q", got, mounted)
	}
	if got := n.loops(); len(got) > len(mounted)/2 {
		return notYet("the loop devices are %q, with mounts of %q", got, mounted)
	}
	return nil
}

// entries returns the names that match a pattern on both disks.
func (n *node) entries(pattern string) (names []string) {
	for _, dir := range []string{n.DataDir, n.DiskDir} {
		paths, _ := filepath.Glob(filepath.Join(dir, pattern))
		for _, path := range paths {
			names = append(names, filepath.Base(path))
		}
	}
	return names
}

// finish reads each volume back on each of its homes, and deletes it, which must leave nothing at all.
func (c *cluster) finish() error {
	for _, v := range c.volumes {
		for _, n := range slices.Backward(v.homes) {
			if err := v.mount(n); err != nil {
				return err
			}
		}
		if err := v.delete(); err != nil {
			return err
		}
	}
	c.volumes = nil
	return c.audit()
}
