"""A small project as each stored format left it. Never make an archive anew once its format has been released."""
