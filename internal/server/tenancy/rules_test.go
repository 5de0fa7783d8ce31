package tenancy

import (
	"errors"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestParseStaging(t *testing.T) {
	const mode = "/rw-file-system-single-node-writer"
	for dir, want := range map[string]string{
		"/local/csi/staging/shop/data" + mode:                                      "shop/data",
		"/local/csi/staging/shop/db[0]/ro-block-device-multi-node-reader-only":     "shop/db[0]",
		"/srv/staging/nomad/client/csi/monolith/hostpath/staging/shop/data" + mode: "shop/data",
		"/local/csi/staging/shop/csi/staging/bank/data" + mode:                     "shop/csi/staging/bank/data",
		"/mnt/base/staging/shop/data" + mode:                                       "shop/data",
		"/local/csi/staging/data" + mode:                                           "/data",
		"/local/csi/per-alloc/1234/data" + mode:                                    "",
		"/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/staging/pvc-1":   "",
	} {
		got := ""
		if staging, ok := parseStaging(dir); ok {
			got = staging.claim()
		}
		if got != want {
			t.Errorf("%s is the stage of %q, want %q", dir, got, want)
		}
	}
}

func TestLikelyOwner(t *testing.T) {
	a, b, c := registration{Namespace: "a"}, registration{Namespace: "b"}, registration{Namespace: "c"}
	for _, test := range []struct {
		staged, registered []registration
		want               string
	}{
		{nil, nil, ""},
		{nil, []registration{a, b}, "a"},
		{[]registration{b}, nil, "b"},
		{[]registration{b}, []registration{a, b}, "b"},
		{[]registration{c, b}, []registration{a, b, c}, "b"},
	} {
		if got := likelyOwner(test.staged, test.registered); got != test.want {
			t.Errorf("staged in %v and registered in %v, the owner is %q, want %q", test.staged, test.registered, got, test.want)
		}
	}
}

func TestWhoMayAsk(t *testing.T) {
	for _, test := range []struct {
		owner                    string
		registrants              []string
		snapshot, expand, delete error
	}{
		{"a", nil, nil, nil, nil},
		{"a", []string{"a"}, nil, nil, nil},
		{"a", []string{"b"}, errNotOwner, errNotOwner, errNotOwner},
		{"a", []string{"a", "b"}, nil, errContested, errContested},
		{volume.Everyone, []string{"b"}, nil, nil, nil},
		{volume.Everyone, []string{"a", "b"}, nil, nil, errContested},
	} {
		snapshot, expand, del := checkOwnerRegistered(test.owner, test.registrants), checkChange(test.owner, test.registrants), checkDelete(test.owner, test.registrants)
		if !errors.Is(snapshot, test.snapshot) || !errors.Is(expand, test.expand) || !errors.Is(del, test.delete) {
			t.Errorf("owned by %s and registered in %q: snapshot %v, expand %v, delete %v", test.owner, test.registrants, snapshot, expand, del)
		}
	}
}
