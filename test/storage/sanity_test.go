package storage

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/test/rig/sanity"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func runSanity(t *testing.T, k kind, least int, options sanity.Options) {
	d := k.prepare(t, 8*roomy).Start()
	options.Params, options.Block, options.Filesystem, options.Bytes = k.named("").Params, k.spec.Block, k.spec.Filesystem, k.spec.Bytes
	if passed := sanity.Run(t, d, options); passed < least {
		t.Errorf("%d specs passed, want at least %d", passed, least)
	}
	awaitEmpty(t, d, "volumes", "snapshots", "trash")
	awaitNoLoops(t, d)
}

func TestSanity(t *testing.T) {
	each(t, withQuotas(imageExt4, imageXFS, imageRaw), func(t *testing.T, k kind) {
		options, least := sanity.Options{}, 89
		if k.name == imageExt4.name && !growsExt4Online() {
			options.Skip, least = "node-expand is called after node-publish", least-1
		}
		runSanity(t, k, least, options)
	})
}

func TestSanityOfExt4Expansion(t *testing.T) {
	if !sandbox.InVM() {
		t.Skip("needs a kernel that grows ext4 online: make e2e-vm runs it")
	}
	runSanity(t, imageExt4, 7, sanity.Options{Focus: "ExpandVolume"})
}
